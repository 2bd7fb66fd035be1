// What nvcc has built in, declared for the host's compiler, which parses device code and drops it.
#pragma once

#include <cuda_runtime_api.h>
#include <device_launch_parameters.h>
#include <math.h>

template <class T>
T __shfl_sync(unsigned, T, int);
template <class T>
T __shfl_xor_sync(unsigned, T, int);
void __syncthreads();
void __syncwarp();
bool __isGlobal(const void*);
void __builtin_assume(bool);
unsigned __byte_perm(unsigned, unsigned, unsigned);
unsigned __float_as_uint(float);
float __uint_as_float(unsigned);
int __float2int_rn(float);
int __float2int_rz(float);
long long __float2ll_rz(float);
float __fdiv_rn(float, float);
float __fsqrt_rn(float);
float rsqrtf(float);
