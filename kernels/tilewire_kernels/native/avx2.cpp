// 16 registers of 8 floats: 12 hold sums.
#define LANES 8
#define STRIP_ROWS 6
#include "exports.h"
