// Reports which slice the driver loaded: 10 * __CUDA_ARCH__, plus 1 for an "a" target.
__device__ unsigned long long loaded;

__global__ void identify() {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
    loaded = 10 * __CUDA_ARCH__ + 1;
#elif defined(__CUDA_ARCH__)
    loaded = 10 * __CUDA_ARCH__;
#endif
}

extern "C" int fixture_run(unsigned long long *result) {
    identify<<<1, 1>>>();
    cudaError_t error = cudaGetLastError();
    return error ? error : cudaMemcpyFromSymbol(result, loaded, sizeof loaded);
}
