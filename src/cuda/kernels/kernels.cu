// The program that runs on a GPU. The library holds this folder as text, and NVRTC compiles it for
// each device at its first use.
#include "crc.cuh"
#include "loco_coding.cuh"
#include "loco_tiles.cuh"
#include "scan.cuh"
#include "steps.cuh"
#include "write.cuh"
