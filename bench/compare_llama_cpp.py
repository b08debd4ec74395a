"""Runs Sluice's CPU backend and llama.cpp on the same model and threads, and prints tokens a second.

Sluice is timed over HTTP, with tokenizing and sampling. llama.cpp is timed by llama-batched-bench, with none of them.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import gguf
from safetensors.torch import load_file


@dataclass(frozen=True)
class Workload:
    name: str
    streams: int
    prompt_tokens: int
    output_tokens: int

    def rate(self, seconds: float) -> float:
        """Output tokens a second, or prompt tokens where only one token is asked for."""
        return self.streams * (self.prompt_tokens if self.output_tokens == 1 else self.output_tokens) / seconds


@dataclass(frozen=True)
class Precision:
    layers: gguf.GGMLQuantizationType
    vocabulary: gguf.GGMLQuantizationType
    sluice_flags: tuple[str, ...] = ()


F16, Q8_0, Q4_0 = gguf.GGMLQuantizationType.F16, gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.Q4_0
# Q4_0 takes 4.5 bits a weight, and int4wo-64 takes 4.6. Beside either, the output layer has 8.
PRECISIONS = {
    "F16": Precision(F16, F16),
    "Q8_0": Precision(Q8_0, Q8_0, ("--torchao-config=int8wo", "--quantize-lm-head")),
    "Q4_0": Precision(Q4_0, Q8_0, ("--torchao-config=int4wo-64", "--quantize-lm-head")),
}
WORKLOADS = [Workload("one stream", 1, 8, 128), Workload("prefill", 2, 512, 1), Workload("16 streams", 16, 8, 64)]


def write_gguf(folder: Path, path: Path, precision: Precision) -> None:
    """For timing only: the heads keep Hugging Face's order, and there is no vocabulary."""
    config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
    if config["model_type"] != "llama":
        raise SystemExit(f"{folder} holds a {config['model_type']} model, and this comparison takes only llama.")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for shard in sorted(folder.glob("*.safetensors")):
        for name, tensor in load_file(shard).items():
            kind = precision.layers if ".layers." in name else precision.vocabulary
            kind = kind if tensor.ndim == 2 else gguf.GGMLQuantizationType.F32
            values = gguf.quantize(tensor.float().numpy(), kind)
            writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]) or name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_sluice(program: Path, folder: Path, threads: int, workload: Workload, precision: Precision) -> float:
    with tempfile.NamedTemporaryFile() as result:
        flags = [
            f"--cpu-threads={threads}",
            f"--num-prompts={workload.streams}",
            f"--random-input-len={workload.prompt_tokens}",
            f"--random-output-len={workload.output_tokens}",
            f"--result-filename={result.name}",
            *precision.sluice_flags,
        ]
        command = [str(program), "bench", "offline", str(folder), "--device=cpu", "--random-range-ratio=1", *flags]
        subprocess.run(command, check=True, capture_output=True)
        return float(json.load(result)["total_latency"])


def time_llama_cpp(program: Path, model: Path, threads: int, workload: Workload) -> float:
    # Its prompt pass yields the first token, so it has one fewer to generate.
    sizes = ["-npl", workload.streams, "-npp", workload.prompt_tokens, "-ntg", workload.output_tokens - 1]
    flags = ["-m", model, "-c", 4096, "-t", threads, "-tb", threads, "--output-format", "jsonl", *sizes]
    run = subprocess.run([program, *map(str, flags)], check=True, capture_output=True, text=True)
    line = next(line for line in run.stdout.splitlines() if line.startswith("{"))
    return float(json.loads(line.replace("-nan", "NaN").replace("nan", "NaN").replace("inf", "Infinity"))["t"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a Llama-style model from Hugging Face")
    parser.add_argument("peers", type=Path, nargs="+", help="builds of llama-batched-bench")
    parser.add_argument("--sluice", type=Path, default=Path("build/bin/sluice"), help="the program")
    parser.add_argument("--precision", choices=PRECISIONS, default="F16", help="by llama.cpp's name for it")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="the programs take turns, and the median is printed")
    arguments = parser.parse_args()
    precision = PRECISIONS[arguments.precision]

    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch) / "model.gguf"
        write_gguf(arguments.folder, model, precision)
        for workload in WORKLOADS:
            seconds: dict[Path, list[float]] = {program: [] for program in (arguments.sluice, *arguments.peers)}
            for _ in range(arguments.rounds):
                ours = time_sluice(arguments.sluice, arguments.folder, arguments.threads, workload, precision)
                seconds[arguments.sluice].append(ours)
                for peer in arguments.peers:
                    seconds[peer].append(time_llama_cpp(peer, model, arguments.threads, workload))
            for program, times in seconds.items():
                print(f"{workload.name:11} {workload.rate(statistics.median(times)):8.1f} tokens/s  {program}")


if __name__ == "__main__":
    main()
