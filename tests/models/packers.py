"""Quantized copies of a checkpoint, packed by each format's own library, beside what that library says they hold.

A packer takes a model's matrices by name, without ".weight". It returns the tensors that replace them, their
dequantized values, and the quantization_config.
"""

import functools
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from models.checkpoints import edit_config

RETIRED_LIBRARIES = ("auto-gptq==0.7.1", "autoawq==0.2.7.post3")


@functools.cache
def retired_libraries():
    """AutoGPTQ and AutoAWQ no longer import beside today's Transformers, but their packing modules need only torch.

    So they are installed apart, with no dependencies, and their packages' own __init__ files are never run.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "sluice"
    folder = cache / "-".join(RETIRED_LIBRARIES).replace("==", "-")
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=cache))
        wheels = ("--only-binary=:all:", "--python-version=3.11", "--platform=manylinux2014_x86_64")
        install = (sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", *wheels)
        subprocess.run([*install, f"--target={partial}", *RETIRED_LIBRARIES], check=True)
        try:
            partial.rename(folder)
        except OSError:  # Another test process was first.
            shutil.rmtree(partial)
    return folder


def import_retired(name):
    parts = name.split(".")
    for depth in range(1, len(parts)):
        package = types.ModuleType(".".join(parts[:depth]))
        package.__path__ = [str(retired_libraries().joinpath(*parts[:depth]))]
        sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(name)


def as_linear(weight):
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight, requires_grad=False)
    return linear


def round_groups(weight, groups, bits, symmetric):
    """Returns the weight on its grid, and the scales and zeros [outputs, groups], all by AutoGPTQ's quantizer."""
    quantizer = import_retired("auto_gptq.quantization.quantizer").Quantizer()
    quantizer.configure(bits, perchannel=True, sym=symmetric)
    rounded, scales, zeros = torch.empty_like(weight), [], []
    for group in range(int(groups.max()) + 1):
        quantizer.find_params(weight[:, groups == group], weight=True)
        quantizer.scale = quantizer.scale.half().float()
        rounded[:, groups == group] = quantizer.quantize(weight[:, groups == group])
        scales.append(quantizer.scale)
        zeros.append(quantizer.zero)
    return rounded, torch.cat(scales, 1), torch.cat(zeros, 1)


def gptq(matrices, bits=4, group_size=64, sym=True, desc_act=False):
    layer_class = import_retired("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    tensors, values = {}, {}
    for name, weight in matrices.items():
        outputs, inputs = weight.shape
        groups = torch.arange(inputs, dtype=torch.int32) // (group_size if group_size > 0 else inputs)
        if desc_act:
            # The order follows from a layer's inputs, so layers that share those share it.
            seed = name.rpartition(".")[0].encode() + bytes([name.endswith(("o_proj", "down_proj", "w2"))])
            groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(sum(seed)))]
        rounded, scales, zeros = round_groups(weight.float(), groups, bits, sym)
        layer = layer_class(bits, group_size, inputs, outputs, bias=True, weight_dtype=torch.float32)
        layer.pack(as_linear(rounded), scales, zeros, groups)
        values[name] = layer(torch.eye(inputs)).T
        tensors |= {f"{name}.{key}": tensor for key, tensor in layer.half().state_dict().items()}
    return tensors, values, transformers.GPTQConfig(bits, group_size=group_size, sym=sym, desc_act=desc_act).to_dict()


def awq(matrices, group_size=64):
    dequantize = import_retired("awq.utils.packing_utils").dequantize_gemm
    sys.modules["awq.utils.utils"] = types.SimpleNamespace(get_best_device=lambda: "cpu")
    layer_class = import_retired("awq.modules.linear.gemm").WQLinear_GEMM
    tensors, values = {}, {}
    for name, weight in matrices.items():
        rounded, scales, zeros = round_groups(weight.float(), torch.arange(weight.shape[1]) // group_size, 4, False)
        layer = layer_class.from_linear(as_linear(rounded), 4, group_size, scales=scales.T, zeros=zeros.T)
        values[name] = dequantize(layer.qweight, layer.qzeros, layer.scales.float(), 4, group_size).T
        tensors |= {f"{name}.{key}": tensor for key, tensor in layer.state_dict().items()}
    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
    return tensors, values, config


def fp8(matrices, block=None, scale_fmt="float"):
    """By Transformers, in DeepSeek's layout. It leaves a matrix alone unless the blocks fit it."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block, "scale_fmt": scale_fmt}
    owner = types.SimpleNamespace(quantization_config=types.SimpleNamespace(**config))
    tensors = Fp8Quantize(owner).convert({f"{name}.weight": weight for name, weight in matrices.items()})
    values = {
        name: Fp8Dequantize(owner)._dequantize_one(tensors[f"{name}.weight"], scales, torch.float32)
        for name in matrices
        if (scales := tensors.get(f"{name}.weight_scale_inv")) is not None
    }
    return tensors, values, config


def calibrate(layer):
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments = layer.quantization_scheme.weights
    rows, columns = arguments.block_structure or (1, arguments.group_size or layer.in_features)
    rows = layer.out_features if arguments.strategy == "tensor" else rows
    pool = functools.partial(torch.nn.functional.max_pool2d, kernel_size=(rows, columns), ceil_mode=True)
    scale, zero = calculate_qparams(-pool(-layer.weight[None])[0], pool(layer.weight[None])[0], arguments)
    layer.weight_scale.copy_(scale.reshape(layer.weight_scale.shape))
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.copy_(zero.reshape(layer.weight_scale.shape))
    if hasattr(layer, "input_scale"):
        layer.input_scale.fill_(0.01)


def compressed_tensors(matrices, scheme):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = torch.nn.Sequential(*(as_linear(weight.clone()) for weight in matrices.values()))
    apply_quantization_config(model, QuantizationConfig(config_groups={scheme: ["Linear"]}))
    for layer in model:
        calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    layers = dict(zip(matrices, model, strict=True))
    tensors = {f"{name}.{key}": t.clone() for name, layer in layers.items() for key, t in layer.state_dict().items()}
    config = compressor.quantization_config.model_dump(mode="json")
    for layer in model:
        if layer.weight_scale.is_floating_point():  # or the products would be rounded to 16 bits
            layer.weight_scale.data = layer.weight_scale.data.float()
    compressor.decompress_model(model)
    return tensors, {name: layer.weight.data for name, layer in layers.items()}, config


def layer_matrices(tensors, ignored=()):
    """All but the embedding, the head, routers and those that end as `ignored` says."""
    return {
        name.removesuffix(".weight"): tensor
        for name, tensor in tensors.items()
        if tensor.ndim == 2 and ".layers." in name and not name.removesuffix(".weight").endswith((".gate", *ignored))
    }


def copy_with(source, folder, tensors):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    return folder


@torch.no_grad()
def write_packed(source, parent, packer, ignored=()):
    """Returns the folders of the quantized checkpoint and of its dequantized twin."""
    torch.set_num_threads(1)
    plain = load_file(source / "model.safetensors")
    matrices = layer_matrices(plain, ignored)
    tensors, values, config = packer(matrices)
    kept = {name: tensor for name, tensor in plain.items() if name.removesuffix(".weight") not in matrices}
    packed = copy_with(source, parent / "packed", tensors | kept)
    edit_config(packed, quantization_config=config)
    return packed, copy_with(source, parent / "twin", plain | {f"{name}.weight": v for name, v in values.items()})


def write_mxfp4_experts(source, parent):
    """gpt-oss's layout, filled with random codes and read by Transformers, whose packer needs a GPU."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator = torch.Generator().manual_seed(0)
    plain = load_file(source / "model.safetensors")
    tensors = {name: tensor for name, tensor in plain.items() if tensor.ndim < 3}
    for name in sorted(plain.keys() - tensors.keys()):
        experts, inputs, outputs = plain[name].shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8, generator=generator)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales)
    packed = copy_with(source, parent / "packed", tensors)
    edit_config(packed, quantization_config={"quant_method": "mxfp4"})
    return packed, copy_with(source, parent / "twin", plain)
