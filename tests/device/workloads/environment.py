"""Use every CUDA library of an environment, and print a digest of each result."""

import hashlib
import json
import os
import sys
from pathlib import Path

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # which repeatable results need


def train(model, inputs, labels):
    """The weights after a few steps, in each precision."""
    model.cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for dtype in (None, torch.bfloat16, torch.float16):
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast("cuda", dtype, enabled=bool(dtype)):
                loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            loss.backward()
            optimizer.step()
    return [loss, *model.parameters()]


def resnet():
    nn = torch.nn

    class Block(nn.Module):
        def __init__(self, narrow, wide, stride):
            super().__init__()
            self.skip = nn.Conv2d(narrow, wide, 1, stride)
            self.path = nn.Sequential(
                *(nn.Conv2d(narrow, wide, 3, stride, 1), nn.BatchNorm2d(wide), nn.ReLU()),
                *(nn.Conv2d(wide, wide, 3, 1, 1), nn.BatchNorm2d(wide)),
            )

        def forward(self, images):
            return (self.path(images) + self.skip(images)).relu()

    model = nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3), nn.BatchNorm2d(64), nn.MaxPool2d(3, 2, 1))
    for narrow, wide in ((64, 64), (64, 128), (128, 256), (256, 512)):
        model.extend([Block(narrow, wide, wide // narrow), Block(wide, wide, 1)])
    model.extend([nn.AvgPool2d(4), nn.Flatten(), nn.Linear(512, 10)])
    return train(model, torch.randn(16, 3, 128, 128).cuda(), torch.arange(16).cuda() % 10)


def transformer():
    nn = torch.nn
    layer = nn.TransformerEncoderLayer(256, 4, 1024, activation="gelu", batch_first=True)
    encoder = nn.TransformerEncoder(layer, 3)
    model = nn.Sequential(nn.Embedding(500, 256), encoder, nn.Flatten(0, 1), nn.Linear(256, 500))
    tokens = torch.randint(500, (8, 128)).cuda()
    return train(model, tokens, tokens.roll(1, 1).flatten())


def linear_algebra():
    results, linalg = [], torch.linalg
    for dtype in (torch.float32, torch.float64, torch.complex64):
        a = torch.randn(300, 300, dtype=dtype).cuda()
        definite = a @ a.mH + torch.eye(300, device="cuda")
        results += [definite, linalg.cholesky(definite), linalg.solve(definite, a), linalg.inv(a)]
        results += [*linalg.qr(a), *linalg.svd(a), *linalg.eigh(definite)]
    return results


def ffts():
    signals = [torch.randn(size).cuda() for size in ((1024, 1024), (1000, 777), (31, 64, 48))]
    return [torch.fft.rfftn(s) for s in signals] + [torch.fft.fftn(s.double()) for s in signals]


def sparse_products():
    """Of small whole numbers, since cuSPARSE adds in no fixed order."""
    dense = (torch.randint(1, 9, (600, 600)) * (torch.rand(600, 600) < 0.03)).float().cuda()
    matrix = dense.to_sparse_csr()
    return [matrix @ dense, matrix @ dense[0], (matrix @ matrix).to_dense()]


def with_cupy():
    import cupy
    import cupyx.scipy.sparse

    values = cupy.random.RandomState(0).standard_normal((400, 400))
    matrix = cupyx.scipy.sparse.csr_matrix(cupy.rint(values) * (values > 1))
    results = [cupy.sort(values.ravel()), values.max(), cupy.fft.fft2(values), values @ values]
    results += [cupy.linalg.inv(values), (matrix @ matrix).toarray()]
    results.append(cupy.random.default_rng(0).random(1000))
    return [torch.from_numpy(result.get()) for result in results]


def digest(task):
    torch.manual_seed(0)
    arrays = [tensor.detach().resolve_conj().cpu().numpy() for tensor in task()]
    assert all(numpy.isfinite(array).all() for array in arrays)
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


if __name__ == "__main__":
    site = Path(sys.argv[1]).resolve()
    sys.path.insert(0, str(site))
    import numpy
    import torch

    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.deterministic = True
    tasks = (resnet, transformer, linear_algebra, ffts, sparse_products, with_cupy)
    digests = {task.__name__: digest(task) for task in tasks}
    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    print(json.dumps({"digests": digests, "loaded": sorted(mapped)}))
