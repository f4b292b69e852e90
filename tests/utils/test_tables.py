import shutil

import pytest
import torch
import toys

from cl_lightning.heads import SimpleCil
from cl_lightning.utils import tables
from cl_lightning.utils.errors import InputError
from cl_lightning.utils.files import cache_folder


@pytest.fixture(autouse=True)
def _all_are_large(monkeypatch):
    monkeypatch.setattr(tables, "MOST_BYTES_IN_MEMORY", 0)


def test_a_head_gets_the_same_rows_from_a_mapped_file_and_no_file_is_left(features, monkeypatch):
    class Nosy(SimpleCil):
        given, mapped = [], []

        def fit(self, task):
            self.given.append(task.features.clone())
            self.mapped.append(not task.features.untyped_storage().resizable())

    toys.train_head(features, Nosy(), data={"class_order": 1})
    monkeypatch.setattr(tables, "MOST_BYTES_IN_MEMORY", 2**30)
    toys.train_head(features, Nosy(), data={"class_order": 1})
    assert Nosy.mapped == [True] * 3 + [False] * 3
    torch.testing.assert_close(Nosy.given[:3], Nosy.given[3:], rtol=0, atol=0)
    assert not [*cache_folder().glob("tmp*")]


def test_a_table_that_would_outgrow_the_disk_is_refused():
    with pytest.raises(InputError, match=r"cannot hold the features of 1,000 images .* set CL_LIGHTNING_CACHE"):
        tables.empty_table(1000, shutil.disk_usage(cache_folder()).total // 1000)
