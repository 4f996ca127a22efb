import json
from pathlib import Path

import numpy as np
import pytest
import torch

import torch_mxops as mx

pytestmark = pytest.mark.usefixtures("device")
CASES = [
    json.loads(line)
    for line in (Path(__file__).parent / "mxnet_vectors/cases.jsonl").read_text().splitlines()
]
TOLERANCE = {"float16": 4e-3, "float32": 1e-5, "float64": 1e-12}


def decode(entry):
    return torch.tensor(entry["data"], dtype=getattr(torch, entry["dtype"])).view(entry["shape"])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_recorded_result(case):
    op = case["op"]
    function = getattr(mx, op[3:]) if op.startswith("np.") else getattr(mx.nd, op)
    options = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in case["kwargs"].items()
    }
    inputs = [decode(entry) for entry in case["inputs"]]
    if case.get("error"):
        with pytest.raises((TypeError, ValueError, IndexError)):
            function(*inputs, **options)
        return

    stored = None
    if stype := case["inputs"][0].get("stype"):
        stored = inputs[0] != 0 if stype == "csr" else (inputs[0] != 0).any(1)
        inputs[0] = inputs[0].to_sparse_csr() if stype == "csr" else inputs[0].to_sparse(1)
    wanted = {i: decode(grad) for i, grad in enumerate(case.get("grads") or []) if grad}
    got = function(*(x.requires_grad_(i in wanted) for i, x in enumerate(inputs)), **options)
    tolerance = max(
        TOLERANCE.get(entry["dtype"], 0) for entry in [case["inputs"][0], case["output"]]
    )
    close = {"rtol": tolerance, "atol": tolerance, "equal_nan": True}
    want = decode(case["output"])
    torch.testing.assert_close(got, want.long() if op.startswith("arg") else want, **close)
    if wanted:
        gradients = torch.autograd.grad(got, [inputs[i] for i in wanted], decode(case["ograd"]))
        for gradient, want in zip(gradients, wanted.values(), strict=True):
            if stored is not None:
                gradient, want = gradient.to_dense()[stored], want[stored]
            torch.testing.assert_close(gradient, want, **close)


def test_dtype_spellings():
    for dtype in ("float16", np.float16, np.dtype("float16"), torch.float16):
        assert mx.nd.softmax(torch.ones(3), dtype=dtype).dtype == torch.float16


def test_out_and_name():
    out = torch.empty(1)
    assert mx.nd.sum(torch.ones(3), out=out, name="total") is out and out.tolist() == [3]


def test_integer_results_do_not_wrap_on_the_way():
    assert mx.nd.mean(torch.tensor([100, 100, 101], dtype=torch.int8)).tolist() == [100]
