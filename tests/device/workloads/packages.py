"""Do real work with one package, and print a digest of the result and what was loaded."""

import ctypes
import hashlib
import importlib
import io
import json
import sys
import time
from pathlib import Path

import numpy

RANDOM = numpy.random.default_rng(0)
first_use = {}


def timed(name, action):
    import torch

    torch.cuda.synchronize()
    started = time.perf_counter()
    result = action()
    torch.cuda.synchronize()
    first_use[name] = time.perf_counter() - started
    return result


def on_gpu(*shape):
    import torch

    return torch.from_numpy(RANDOM.standard_normal(shape, dtype=numpy.float32)).cuda()


def raw(*tensors):
    return b"".join(tensor.detach().float().cpu().numpy().tobytes() for tensor in tensors)


def jpeg():
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(RANDOM.integers(0, 255, (256, 256, 3), dtype=numpy.uint8)).save(file, "JPEG")
    return file.getvalue()


def nvjpeg(site):
    import torch

    library = ctypes.CDLL(str(next(site.rglob("libnvjpeg.so.*"))))
    output = torch.zeros(256, 256, 3, dtype=torch.uint8, device="cuda")
    handle, state, data = ctypes.c_void_p(), ctypes.c_void_p(), jpeg()
    image = (ctypes.c_size_t * 8)(output.data_ptr(), 0, 0, 0, 256 * 3)  # four planes, four pitches
    interleaved_rgb = 5
    assert library.nvjpegCreateSimple(ctypes.byref(handle)) == 0
    assert library.nvjpegJpegStateCreate(handle, ctypes.byref(state)) == 0
    arguments = handle, state, data, ctypes.c_size_t(len(data)), interleaved_rgb, image, None
    assert timed("decode", lambda: library.nvjpegDecode(*arguments)) == 0
    assert output.any()
    return raw(output)


def torchvision(site):
    import torch
    import torchvision

    corners = on_gpu(500, 2).abs() * 20
    boxes, scores = torch.cat([corners, corners + 15], 1), on_gpu(500)
    kept = timed("nms", lambda: torchvision.ops.nms(boxes, scores, 0.5))
    pooled = torchvision.ops.roi_align(on_gpu(1, 8, 64, 64), [boxes[:50]], 7)
    data = torch.frombuffer(bytearray(jpeg()), dtype=torch.uint8)
    return raw(kept, pooled, torchvision.io.decode_jpeg(data, device="cuda"))


def bitsandbytes(site):
    from bitsandbytes import functional

    weights = on_gpu(512, 512).half()
    packed, state = timed("quantize", lambda: functional.quantize_4bit(weights, quant_type="nf4"))
    blocks, block_state = functional.quantize_blockwise(weights)
    restored = functional.dequantize_blockwise(blocks, block_state)
    return raw(packed, functional.dequantize_4bit(packed, state), restored)


def xgboost(site):
    import xgboost

    features = RANDOM.standard_normal((20000, 20))
    data = xgboost.DMatrix(features, features[:, 0] * features[:, 1] > 0)
    model = xgboost.train({"device": "cuda", "objective": "binary:logistic"}, data, 20)
    # xgboost falls back to the CPU by itself, which would prove nothing.
    assert json.loads(model.save_config())["learner"]["generic_param"]["device"].startswith("cuda")
    return bytes(model.save_raw("json"))


def cupy(site):
    import cupy

    values = cupy.asarray(RANDOM.integers(0, 10**6, 100_000))
    # Thrust sorts, and CUB sums and scans. Both are compiled into the wheel.
    results = cupy.sort(values), cupy.argsort(values), values.sum(), cupy.cumsum(values)
    return b"".join(result.get().tobytes() for result in results)


def pytorch(site):
    import torch

    values = on_gpu(1024, 1024)
    ordered = timed("libtorch_cuda", lambda: values.sort().values)
    weights = values.bfloat16()
    product = timed("cuBLASLt", lambda: torch.nn.functional.linear(weights, weights, weights[0]))
    spectrum = timed("cuFFT", lambda: torch.view_as_real(torch.fft.rfft2(values[:1000, :1000])))
    heads = weights.view(4, 4, 1024, 64)
    attention = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
    return raw(ordered, product, spectrum, attention, values.softmax(1), values @ values)


if __name__ == "__main__":
    site = Path(sys.argv[2]).resolve()
    sys.path[:0] = [str(site), *sys.argv[3:]]
    package = {"pytorch": "torch", "nvjpeg": "torch"}.get(sys.argv[1], sys.argv[1])
    started = time.perf_counter()
    importlib.import_module(package)
    imported = time.perf_counter() - started
    digest = hashlib.sha256(globals()[sys.argv[1]](site)).hexdigest()
    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    loaded = sorted(Path(path).name for path in mapped if path.startswith(str(site)))
    print(
        json.dumps({"digest": digest, "loaded": loaded, "first_use": first_use, "import": imported})
    )
