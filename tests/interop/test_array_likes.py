import array
import enum

import numpy as np
import pytest

import tilewise as tw


class OnlyDLPack:
    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


@pytest.mark.parametrize(
    "value",
    [[1, 2], [[1.5], [2]], (True, False), range(3), [], array.array("f", [1, 2]), [np.ones(2)] * 2],
)
def test_sequences_are_read_as_numpy_reads_them(value):
    np.testing.assert_array_equal(tw.add(value, 1), np.add(value, 1), strict=True)


def test_numpy_scalars_keep_their_dtype_and_python_scalars_adapt():
    class Level(enum.IntEnum):
        HIGH = 3

    x = np.ones(2, np.float32)
    assert tw.add(x, np.float64(1)).dtype == np.float64
    assert tw.add(x, Level.HIGH).dtype == np.float32
    result = tw.add(np.float16(1), 2)
    assert type(result) is np.float16 and result == 3


def test_a_dlpack_producer_is_read_where_it_lies():
    x = np.arange(12, dtype=np.float32).reshape(3, 4)[:, ::2]
    np.testing.assert_array_equal(tw.square(OnlyDLPack(x)), x * x, strict=True)


def test_each_result_has_the_masks_of_the_arguments_that_it_depends_on():
    x = np.ma.array([1.0, 2.0, 3.0], mask=[0, 1, 0], fill_value=-9)
    y = np.ma.array([[10.0], [20.0]], mask=[[0], [1]])
    total, doubled, plain = tw.kernel(lambda x, y, z: (x + y, 2 * x, -z))(x, y, np.ones(2))
    assert total.tolist() == (x + y).tolist()
    assert doubled.filled().tolist() == [2, -9, 6]
    assert type(plain) is np.ndarray
    doubled[0] = np.ma.masked
    assert x.mask.tolist() == [False, True, False]


def test_the_masked_constant_masks_everything():
    assert tw.add(np.ones(2), np.ma.masked).mask.all()
    assert tw.sin(np.ma.masked).mask


def test_out_takes_the_mask():
    x, y = np.ma.array([1.0, 2.0], mask=[0, 1]), np.ma.array([3.0, 4.0], mask=[1, 0])
    swapped = tw.kernel(lambda x, y: (y, x))(x, y, out=(x, y))
    assert swapped[0] is x and x.tolist() == [None, 4] and y.tolist() == [1, None]
    assert tw.add(np.ones(2), 1, out=x).tolist() == [2, 2]


def test_a_mask_that_would_be_lost_is_an_error():
    x, out = np.ma.array([1.0, 2.0], mask=[0, 1]), np.zeros(2)
    with pytest.raises(tw.TilewiseError, match="mask"):
        tw.sin(x, out=out)
    assert not out.any()
    with pytest.raises(tw.TilewiseError, match="mask"):
        tw.sin([[x], [x]])


def test_subclasses_come_back_as_from_a_ufunc(tmp_path):
    class Labelled(np.ndarray):
        def __array_finalize__(self, source):
            self.label = getattr(source, "label", None)

    x = np.ones(2).view(Labelled)
    x.label = "volts"
    assert tw.add(np.ones((3, 1)), x).label == "volts"
    mapped = np.memmap(tmp_path / "x", np.float32, "w+", shape=3)
    assert type(tw.cos(mapped)) is type(np.cos(mapped))
    assert tw.cos(mapped, out=mapped) is mapped and mapped.tolist() == [1, 1, 1]


def test_a_subclass_with_its_own_arithmetic_is_refused():
    class Quantity(np.ndarray):
        def __array_ufunc__(self, *_, **__):
            raise AssertionError

    with pytest.raises(tw.TilewiseError, match="Quantity"):
        tw.sin(np.ones(2).view(Quantity))


def endless_list():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "error", "word"),
    [
        ("1.5", TypeError, "str"),
        (None, TypeError, "NoneType"),
        ({1: 2}, TypeError, "dict"),
        (1j, TypeError, "complex128"),
        ([[1], [2, 3]], ValueError, "rectangular"),
        (endless_list(), ValueError, "rectangular"),
    ],
)
def test_what_is_not_an_array_of_real_numbers_is_named(value, error, word):
    with pytest.raises(error, match=word) as caught:
        tw.sin(value)
    assert isinstance(caught.value, tw.TilewiseError)
