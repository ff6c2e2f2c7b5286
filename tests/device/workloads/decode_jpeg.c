/* Encodes a pattern with nvJPEG, decodes it again, and prints a hash of the pixels. */
#include <cuda_runtime_api.h>
#include <nvjpeg.h>
#include <stdio.h>
#include <stdlib.h>

enum { SIDE = 256, PITCH = 3 * SIDE, SIZE = PITCH * SIDE };

#define CHECK(call) \
    if (call) return printf("failed: %s\n", #call), 1

static unsigned char pixels[SIZE], jpeg[SIZE];

int main(void) {
    for (int at = 0; at < SIZE; ++at) pixels[at] = at % PITCH / 3 * (at % 3) / 2 + at / PITCH / 16;
    nvjpegImage_t image = {.pitch = {PITCH}};
    CHECK(cudaMalloc((void **)image.channel, SIZE));
    CHECK(cudaMemcpy(image.channel[0], pixels, SIZE, cudaMemcpyHostToDevice));

    nvjpegHandle_t handle;
    nvjpegEncoderState_t encoder;
    nvjpegEncoderParams_t settings;
    size_t length = 0;
    CHECK(nvjpegCreateSimple(&handle));
    CHECK(nvjpegEncoderStateCreate(handle, &encoder, 0));
    CHECK(nvjpegEncoderParamsCreate(handle, &settings, 0));
    CHECK(nvjpegEncoderParamsSetSamplingFactors(settings, NVJPEG_CSS_420, 0));
    CHECK(nvjpegEncodeImage(handle, encoder, settings, &image, NVJPEG_INPUT_RGBI, SIDE, SIDE, 0));
    CHECK(nvjpegEncodeRetrieveBitstream(handle, encoder, NULL, &length, 0) || length > SIZE);
    CHECK(nvjpegEncodeRetrieveBitstream(handle, encoder, jpeg, &length, 0));
    CHECK(cudaDeviceSynchronize());

    static unsigned char decoded[SIZE];
    nvjpegJpegState_t decoder;
    CHECK(cudaMemset(image.channel[0], 0, SIZE));
    CHECK(nvjpegJpegStateCreate(handle, &decoder));
    CHECK(nvjpegDecode(handle, decoder, jpeg, length, NVJPEG_OUTPUT_RGBI, &image, 0));
    CHECK(cudaMemcpy(decoded, image.channel[0], SIZE, cudaMemcpyDeviceToHost));

    unsigned long long hash = 0, error = 0;
    for (int at = 0; at < SIZE; ++at) {
        hash = hash * 1000003 + decoded[at];
        error += abs(decoded[at] - pixels[at]);
    }
    CHECK(error > 8 * SIZE);
    printf("decoded %llx\n", hash);
    return 0;
}
