"""Each format's own library reads the bytes as `published.draw` means them, and the other tests hold us to those."""

import pytest
import torch
import torch.nn.functional as F

from moe_layer.core.formats import FORMATS
from moe_layer.ops.packed import dequantise, quantise_nf4
from tests.quantised.published import SETTINGS, H, I, draw


def test_mxfp4():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored, values = draw("mxfp4", (3, I, H))
    assert torch.equal(convert_moe_packed_tensors(stored["_blocks"], stored["_scales"]).cpu().double(), values.mT)


def test_block_fp8_with_partial_blocks():
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    stored, values = draw("fp8", (2 * I, H))
    whole_blocks = F.pad(stored[""].view(torch.uint8), (0, -H % 128, 0, -2 * I % 128)).view(torch.float8_e4m3fn)
    theirs = Fp8Dequantize(None)._dequantize_one(whole_blocks, stored["_scale_inv"], torch.float32)
    assert torch.equal(theirs[: 2 * I, :H], values.float())


@pytest.mark.parametrize("format", ["int4", "nvfp4_global"])
def test_compressed_tensors(format):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationScheme

    stored, values = draw(format, (I, H))
    scheme = QuantizationScheme(**SETTINGS[format]["config_groups"]["group_0"])
    compressor = library.compressors.BaseCompressor.get_value_from_registry(SETTINGS[format]["format"])
    theirs = compressor.decompress({f"weight{suffix}": tensor for suffix, tensor in stored.items()}, scheme)["weight"]
    torch.testing.assert_close(theirs, values.to(theirs.dtype), rtol=torch.finfo(theirs.dtype).eps, atol=0)


def test_nvfp4_of_modelopt():
    tensors = pytest.importorskip("modelopt.torch.quantization.qtensor")
    stored, values = draw("nvfp4", (I, H))
    scales = {"scale": stored["_scale"], "double_scale": stored["_scale_2"], "block_sizes": {-1: 16}}
    theirs = tensors.NVFP4QTensor(values.shape, torch.float32, stored[""]).dequantize(**scales)
    torch.testing.assert_close(theirs, values.float(), rtol=2e-7, atol=0)


def test_nf4_rounds_as_bitsandbytes_does():
    library = pytest.importorskip("bitsandbytes.functional")
    weights = torch.randn(I, 256).bfloat16().float()
    weights[3, :64] = 0
    theirs = library.dequantize_4bit(*library.quantize_4bit(weights, blocksize=64, quant_type="nf4"))
    assert torch.equal(dequantise(FORMATS["nf4"], *quantise_nf4(FORMATS["nf4"], weights)), theirs)
