import pytest

from tilewise.codegen.c.names import function_name, parameter_names


@pytest.mark.parametrize(
    ("stem", "name"),
    [
        ("snake", "snake"),
        ("Sin", "Sin"),
        ("sin", "sin_kernel"),
        ("expf", "expf_kernel"),
        ("int", "int_kernel"),
        ("main", "main_kernel"),
        ("memcpy", "memcpy_kernel"),
        ("uint8_t", "uint8_t_kernel"),
        ("import", "import_kernel"),
        ("my model.v2", "my_model_v2"),
        ("3d", "tensor_3d"),
        ("_start", "start"),
        ("x); } /*", "x"),
    ],
)
def test_a_default_name_is_made_safe(stem, name):
    assert function_name(stem) == name


@pytest.mark.parametrize(("chosen", "advice"), [("sin", "sin_kernel"), ("../a b", "a_b")])
def test_a_chosen_name_is_never_changed_silently(chosen, advice):
    with pytest.raises(ValueError, match=f"Use {advice}."):
        function_name("model", chosen)


def test_parameters_stay_distinct():
    assert parameter_names(["X", "x", "x:1", "x/1"]) == ["x", "x_1", "x_1_1", "x_1_2"]
