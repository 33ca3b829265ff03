"""A base over several GPUs. The cards and the loader are stand-ins."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig
from transformers.integrations import accelerate
from transformers.quantizers.auto import AutoHfQuantizer

from greenroom.core.common.errors import DoesNotFitError
from greenroom.core.common.operation import OperationContext
from greenroom.core.common.units import GB
from greenroom.core.hardware.system import DeviceSample
from greenroom.core.models.bases import Base, BaseKey
from greenroom.core.models.loaded import AdapterRef
from greenroom.core.models.memory.devices import Devices
from greenroom.core.models.memory.dims import ModelDims
from greenroom.core.models.pool import ModelPool
from greenroom.core.schema.settings import Settings


class Rig:
    """Cards of 10, 20 and 10 GB, of which nine tenths may be used. Its loader fills them in turn."""

    def __init__(self, sizes=(("a", 10), ("b", 20), ("c", 10))):
        cards = [DeviceSample(name, name, "gpu", int(size * GB), int(size * GB)) for name, size in sizes]
        self.time = iter(range(10**6))
        devices = Devices(lambda: cards, Settings, self.time.__next__)
        devices.await_gpu_free = lambda _: None
        self.pool = ModelPool(devices, self, Settings, lambda *_: None, self.time.__next__)

    def load_base(self, base, room, settings, task):
        left, sizes = base.folder.shape.stored_bytes, {}
        for card, limit in room.items():
            sizes[card] = min(left, limit)
            left -= sizes[card]
        assert not left
        return SimpleNamespace(bytes=sum(sizes.values()), bytes_on=sizes.get, notes=[])

    def release_memory(self):
        pass

    def base(self, name, size):
        shape = ModelDims(1, 1, 1, 1, 1, 1, 1, 1, stored_bytes=size * GB)
        return Base(BaseKey(name, "", "none"), SimpleNamespace(shape=shape), 1, False)

    def lease(self, name, size):
        return self.pool.lease(self.base(name, size), AdapterRef(name, "base"), lambda _: 0, OperationContext())

    def load(self, name, size):
        with self.lease(name, size) as resident:
            return resident

    def used(self, owner="base"):
        return {device.id: round(device.owners[owner] / GB, 1) for device in self.pool.describe()[0]}


@pytest.fixture
def rig():
    return Rig()


def test_a_base_goes_whole_where_it_fits_without_evicting(rig):
    for name, size in (("first", 12), ("second", 8), ("third", 8), ("fourth", 5)):
        rig.load(name, size)
    assert rig.used() == {"a": 8, "b": 17, "c": 8}


def test_one_that_fits_on_no_card_takes_as_few_as_will_do_and_its_cache_is_divided_alike(rig):
    with rig.lease("large", 20) as resident:
        assert rig.used() == {"a": 0, "b": 15.3, "c": 4.7}
        assert resident.stage.describe().notes == ["It fits on no one GPU, so it is spread: 15.3 GB on b, 4.7 GB on c."]
        with rig.pool.reserve(resident.stage, "cache", "The cache") as resize:
            resize(2 * GB)
            assert rig.used("cache") == {"a": 0, "b": 1.5, "c": 0.5}
            with pytest.raises(DoesNotFitError, match="budget on b"):
                resize(4 * GB)
    assert rig.pool.unload().freed_bytes == 20 * GB
    assert not any(ledger.holdings for ledger in rig.pool.devices.ledgers.values())


def test_evicting_it_from_one_card_frees_them_all_and_its_lease_holds_on_all(rig):
    with rig.lease("large", 20), rig.lease("small", 8), pytest.raises(DoesNotFitError, match="large"):
        rig.load("other", 8)
    rig.load("wide", 12)
    assert rig.used() == {"a": 8, "b": 12, "c": 0}


def test_one_too_large_for_all_evicts_nothing(rig):
    rig.load("small", 8)
    with pytest.raises(DoesNotFitError, match="Nothing was evicted"):
        rig.load("vast", 33)
    assert sum(rig.used().values()) == 8


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("cards", [2, 3])
def test_transformers_finds_a_place_for_every_layer_within_the_limits(bits, cards, monkeypatch):
    """With Qwen3-8B's shape, whose embeddings and output layer are each a fifth of it at 4 bits."""
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    config = AutoConfig.for_model("qwen3", vocab_size=151936, tie_word_embeddings=False, **sizes)
    shape, limits = ModelDims.from_config(config.to_dict()), {}
    size = shape.weight_bytes(f"{bits}bit", 2)
    card = int((1.16 * (size + cards * 2 * 151936 * 4096)) / cards / 0.9)
    rig = Rig([(str(number), card / GB) for number in range(cards)])
    rig.load_base = lambda _, room, *__: limits.update(room) or 1 / 0
    base = Base(BaseKey("qwen", "", f"{bits}bit"), SimpleNamespace(shape=shape), 1, False)
    with (
        pytest.raises(ZeroDivisionError),
        rig.pool.lease(base, AdapterRef("a", "base"), lambda _: 0, OperationContext()),
    ):
        pass
    quantizer = AutoHfQuantizer.from_config(BitsAndBytesConfig(**{f"load_in_{bits}bit": True}), pre_quantized=False)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        quantizer.preprocess_model(model=model, dtype=torch.bfloat16, device_map="sequential", use_kernels=False)
    monkeypatch.setattr(accelerate, "accelerate_max_memory", dict)
    places = accelerate._get_device_map(model, "sequential", dict(enumerate(limits.values())), quantizer)
    assert len(limits) == cards and set(places.values()) <= set(range(cards))


def test_training_needs_it_on_one_card(rig):
    base = rig.base("large", 20)

    def fit(whole):
        return rig.pool.fit("It", base.key, base.folder.shape, "none", lambda _: 0, whole=whole)

    assert "fits in b with c" in fit(False).reason and not fit(True).fits
    rig.load("large", 20)
    assert "training needs it on one" in fit(True).reason
    with (
        pytest.raises(DoesNotFitError, match="spread"),
        rig.pool.lease_base(base, lambda _: 0, OperationContext(), "", whole=True),
    ):
        pass


def test_workers_get_a_card_each_and_hold_it_until_they_end(rig):
    rig.load("idle", 12)
    with rig.lease("busy", 8):
        assert rig.pool.fit_workers("Training", lambda _: 7 * GB, 2).evicts == ["idle"]
        with rig.pool.set_aside("Training", lambda _: 7 * GB, 2) as cards:
            assert cards == ["b", "c"]
            assert (rig.used(), rig.used("job")) == ({"a": 8, "b": 0, "c": 0}, {"a": 0, "b": 7, "c": 7})
            with pytest.raises(DoesNotFitError, match="In use or pinned: Training"):
                rig.load("large", 16)
        assert not rig.pool.fit_workers("Training", lambda _: 7 * GB, 3).fits
    assert rig.used("job") == {"a": 0, "b": 0, "c": 0}
