// 32 registers of 16 floats: 16 hold sums.
#define LANES 16
#define STRIP_ROWS 8
#include "exports.h"
