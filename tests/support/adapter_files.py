"""Edits the files of an adapter, and reads them as the server does."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from xpuray.lora.base_model import Base
from xpuray.lora.files import AdapterError
from xpuray.lora.reading import read_adapter
from xpuray_worker.loading.checkpoint import read_config
from xpuray_worker.models import read_architecture


def served(folder):
    return Base(str(folder), folder, read_architecture(read_config(folder)), has_weights=True)


def edit_adapter_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    path = folder / "adapter_model.safetensors"
    tensors = edit({key: tensor.clone() for key, tensor in load_file(path).items()})
    path.unlink()
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path)


def pickle_instead(folder, edit=dict, **options):
    path = folder / "adapter_model.safetensors"
    torch.save(edit(load_file(path)), folder / "adapter_model.bin", **options)
    path.unlink()
    return folder / "adapter_model.bin"


def read(folder, base, max_rank=64):
    return list(read_adapter(folder, base, max_rank).factors)


def refusal(folder, base, max_rank=64):
    with pytest.raises(AdapterError) as caught:
        read(folder, base, max_rank)
    return str(caught.value)


def assert_same(actual, expected):
    assert [(each.module, each.scale) for each in actual] == [(each.module, each.scale) for each in expected]
    torch.testing.assert_close([each[1:3] for each in actual], [each[1:3] for each in expected], rtol=0, atol=0)
