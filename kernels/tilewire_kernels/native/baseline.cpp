// Registers of 4 floats, which every 64-bit CPU has (SSE2, NEON).
#define LANES 4
#define STRIP_ROWS 6
#include "exports.h"
