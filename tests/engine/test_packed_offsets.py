import numpy as np
import pytest
import torch

from hogwild.engine.calls import copies


@pytest.mark.parametrize("size", [0.0, 1e-40, 1e-30, 1e-4, 1.0, 1e37])
def test_each_comes_back_to_within_half_a_step_of_its_block(size):
    values = (torch.randn(5, 128, generator=torch.Generator().manual_seed(0)) * size).bfloat16()
    values[1] /= 1000
    values[:, ::9] = 0
    packed, result = values.clone().view(torch.uint8).flatten().numpy(), np.full(5 * 256, 255, np.uint8)
    copies.pack_offsets(values=packed, blocks=5)
    copies.unpack_offsets(target=result, source=packed[: 5 * 66].copy(), blocks=5)
    found, values = torch.from_numpy(result).view(torch.bfloat16).view(5, 128).double(), values.double()
    assert ((found - values).abs() <= values.abs().amax(1, keepdim=True) * (1 / 14 + 2**-7) + 1e-37).all()
    assert not found[:, ::9].any()
