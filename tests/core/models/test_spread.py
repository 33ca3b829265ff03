"""A base over several GPUs. The cards and the loader are stand-ins."""

from types import SimpleNamespace

import pytest

from greenroom.core.hardware.reading import Reading
from greenroom.core.models.bases import Base, BaseKey
from greenroom.core.models.devices import Devices
from greenroom.core.models.pool import Pool
from greenroom.core.models.residents import Role
from greenroom.core.models.sizing import Shape
from greenroom.core.schema.errors import DoesNotFitError
from greenroom.core.schema.settings import Settings
from greenroom.core.schema.task import Task
from greenroom.core.schema.units import GB


class Rig:
    """Cards of 10, 20 and 10 GB, of which nine tenths may be used. Its loader fills them in turn."""

    def __init__(self):
        cards = [Reading(name, name, "gpu", size * GB, size * GB) for name, size in (("a", 10), ("b", 20), ("c", 10))]
        self.time = iter(range(10**6))
        devices = Devices(lambda: cards, Settings, self.time.__next__)
        devices.await_gpu_free = lambda _: None
        self.pool = Pool(devices, self, Settings, lambda *_: None, self.time.__next__)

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
        shape = Shape(1, 1, 1, 1, 1, 1, 1, 1, stored_bytes=size * GB)
        return Base(BaseKey(name, "", "none"), SimpleNamespace(shape=shape), 1, False)

    def lease(self, name, size):
        return self.pool.lease(self.base(name, size), Role(name, "base"), lambda _: 0, Task())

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
        assert rig.used() == {"a": 0, "b": 16, "c": 4}
        assert resident.stage.describe().notes == ["It fits on no one GPU, so it is spread: 16.0 GB on b, 4.0 GB on c."]
        with rig.pool.reserve(resident.stage, "cache", "The cache") as resize:
            resize(2 * GB)
            assert rig.used("cache") == {"a": 0, "b": 1.6, "c": 0.4}
            with pytest.raises(DoesNotFitError, match="budget on b"):
                resize(3 * GB)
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


def test_training_needs_it_on_one_card(rig):
    base = rig.base("large", 20)

    def fit(whole):
        return rig.pool.fit("It", base.key, base.folder.shape, "none", lambda _: 0, whole=whole)

    assert "fits in b with c" in fit(False).reason and not fit(True).fits
    rig.load("large", 20)
    assert "training needs it on one" in fit(True).reason
    with pytest.raises(DoesNotFitError, match="spread"), rig.pool.lease_base(base, lambda _: 0, Task(), "", whole=True):
        pass
