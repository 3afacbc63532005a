"""Multiplies fp16 and bf16 matrices of many shapes through cuBLAS, and prints as JSON which products are wrong.

The inputs are -1, 0 and 1, and so sparse that every sum is an integer that both types hold exactly. A product C of A
and B is then checked without cuBLAS, and with no tolerance: C r must equal A (B r) for a random vector r.
"""

import itertools
import json

import torch

ROWS = [1, 8, 49, 128, 197, 384, 512, 784, 1024, 2048, 3136, 4096, 12544]
COLUMNS_AND_DEPTHS = [
    (64, 256),
    (256, 64),
    (512, 2048),
    (768, 768),
    (1000, 2048),
    (2304, 768),
    (768, 3072),
    (4096, 1024),
]
BATCHES = [(12, 128, 128, 64), (12, 128, 64, 128), (96, 512, 512, 64), (32, 197, 64, 200), (4, 1024, 1024, 512)]
"""Each is a number of matrices, and their rows, columns and depth."""
TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
SPREAD = 16
"""The standard deviation of a sum. bf16 is exact up to 256, which is 16 times as much."""


def sparse(shape, depth, dtype):
    density = min(1, SPREAD / depth**0.5)
    draw = torch.rand(shape, device="cuda", dtype=torch.float16)
    return (draw < density / 2).to(dtype) - (draw > 1 - density / 2).to(dtype)


def times(matrix, vector):
    """Stays below 2**24, so float32 is exact."""
    return (matrix.float() * vector.unsqueeze(-2)).sum(-1)


def is_right(kind, dtype, batch, rows, columns, depth):
    a = sparse((*batch, rows, depth), depth, dtype)
    # A linear layer stores its weights transposed, which takes other kernels.
    transposed = kind in ("linear", "biased")
    b = sparse((columns, depth), depth, dtype).T if transposed else sparse((*batch, depth, columns), depth, dtype)
    bias = torch.randint(0, 2 if kind == "biased" else 1, (columns,), device="cuda").to(dtype)
    # What cuBLAS leaves unwritten stays NaN.
    product = torch.full((*batch, rows, columns), torch.nan, device="cuda", dtype=dtype)
    if kind == "biased":
        torch.addmm(bias, a, b, out=product)
    else:
        torch.matmul(a, b, out=product)
    vector = torch.randint(1, 64, (columns,), device="cuda").float()
    return torch.equal(times(product, vector), times(a, times(b, vector)) + (bias * vector).sum())


def main():
    torch.manual_seed(1)
    single = itertools.product(["plain", "linear", "biased"], ROWS, COLUMNS_AND_DEPTHS)
    cases = [(kind, (), rows, *rest) for kind, rows, rest in single]
    cases += [("batched", (count,), *shape) for count, *shape in BATCHES]
    wrong = [
        f"{name} {kind} {'x'.join(map(str, (*batch, *shape)))}"
        for name, dtype in TYPES.items()
        for kind, batch, *shape in cases
        if not is_right(kind, dtype, batch, *shape)
    ]
    count = torch.cuda.get_device_properties(0).multi_processor_count
    print(json.dumps({"multiprocessors": count, "products": len(TYPES) * len(cases), "wrong": wrong}), flush=True)


if __name__ == "__main__":
    main()
