import functools
import os

import pytest

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


@pytest.fixture(scope="session")
def tokenizer_folder(request, tmp_path_factory):
    """`tokenizer_folder(name)` is the folder of a real tokenizer or of one from families.py."""
    from huggingface_hub import snapshot_download

    from text.families import FAMILIES

    @functools.cache
    def folder(name):
        if name == "smollm2":
            return request.getfixturevalue("smollm2")
        if name == "gpt2":
            return snapshot_download("openai-community/gpt2", allow_patterns=["config.json", "tokenizer*.json"])
        path = tmp_path_factory.mktemp(name)
        FAMILIES[name]().save(str(path / "tokenizer.json"))
        return path

    return folder
