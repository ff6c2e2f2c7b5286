#include <Python.h>

#include "helper.h"

constexpr int COUNT = 4;

__global__ void saxpy(float a, const float *x, float *y) {
    y[threadIdx.x] += a * x[threadIdx.x];
}

// `values` holds x and then y. The result replaces y.
static cudaError_t compute(float a, float (&values)[2 * COUNT]) {
    float *device;
    cudaError_t error = cudaMalloc(&device, sizeof values);
    if (error) return error;
    error = cudaMemcpy(device, values, sizeof values, cudaMemcpyHostToDevice);
    if (!error) {
        saxpy<<<1, COUNT>>>(a, device, device + COUNT);
        error = cudaGetLastError();
    }
    if (!error) error = cudaMemcpy(values, device, sizeof values, cudaMemcpyDeviceToHost);
    cudaFree(device);
    return error;
}

static PyObject *run(PyObject *, PyObject *) {
    float values[2 * COUNT];
    float *x = values, *y = values + COUNT;
    helper_fill(x, COUNT, 1);
    helper_fill(y, COUNT, 10);
    if (cudaError_t error = compute(2, values))
        return PyErr_Format(PyExc_RuntimeError, "CUDA error %d: %s", error,
                            cudaGetErrorString(error));
    return Py_BuildValue("[ffff]", y[0], y[1], y[2], y[3]);
}

static PyMethodDef methods[] = {
    {"run", run, METH_NOARGS, "Return 2 * [0, 1, 2, 3] + [0, 10, 20, 30], computed on the GPU."},
    {},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "saxpy._native", nullptr, 0, methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&definition); }
