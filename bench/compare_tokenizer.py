"""Runs `sluice bench tokenizer` and Hugging Face's `tokenizers` on the same prompts, and prints their CPU times."""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from tokenizers import Tokenizer

LINES_PER_PROMPT = 100


def measure_sluice(program: Path, folder: Path, text: Path) -> dict[str, float]:
    with tempfile.NamedTemporaryFile() as result:
        flags = [f"--model={folder}", f"--text={text}", f"--lines-per-prompt={LINES_PER_PROMPT}"]
        command = [str(program), "bench", "tokenizer", *flags, f"--result-filename={result.name}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        figures: dict[str, float] = json.load(result)
    return figures


def measure_reference(folder: Path, text: Path) -> dict[str, float]:
    with text.open(encoding="utf-8-sig", newline="\n") as file:
        lines = file.readlines()
    prompts = ["".join(lines[start : start + LINES_PER_PROMPT]) for start in range(0, len(lines), LINES_PER_PROMPT)]
    started = time.process_time()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    loaded = time.process_time()
    # Its fastest call, which skips the offsets.
    tokens = sum(len(tokenizer.encode_batch_fast([prompt], add_special_tokens=False)[0]) for prompt in prompts)
    seconds = time.process_time() - loaded
    megabytes = text.stat().st_size / 1e6
    return {"tokens": tokens, "load_ms": (loaded - started) * 1e3, "encode_mb_per_second": megabytes / seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds tokenizer.json")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--sluice", type=Path, default=Path("build/bin/sluice"), help="the program")
    arguments = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    ours = measure_sluice(arguments.sluice, arguments.folder, arguments.text)
    theirs = measure_reference(arguments.folder, arguments.text)
    if ours["tokens"] != theirs["tokens"]:
        raise SystemExit(f"Sluice gives {ours['tokens']} tokens and Hugging Face {theirs['tokens']}.")
    for name, figures in (("Sluice", ours), ("Hugging Face", theirs)):
        print(
            f"{name:13} loads in {figures['load_ms']:4.0f} ms and encodes {figures['encode_mb_per_second']:5.1f} MB/s"
        )
    print(f"Sluice encodes {ours['encode_mb_per_second'] / theirs['encode_mb_per_second']:.1f} times as fast.")


if __name__ == "__main__":
    main()
