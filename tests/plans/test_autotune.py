"""The tuner's decisions, with a made-up clock, and what a `Tuning` does to compiled programs."""

import functools
import json
import threading
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxdeform as jd
from jaxdeform._core import choices, lowering
from jaxdeform._plans import autotune, timing
from tests.sharding.test_data_parallel import place
from tests.support import cases, harness, processes
from tests.support.harness import assert_matches_oracle, both_passes, native_calls

CASE = cases.attention(queries=300)
ARGUMENTS = (CASE.cotangent, *CASE.operands)
# A scatter that is not the default, a choice that only it has, and another scatter.
KERNEL, SECOND_CHOICE, OTHER_SCATTER = (
    ("sorted", "chunk=32", "atomic") if harness.backend().is_gpu else ("parts", "parts=8", "binned")
)
CHOICE = f"scatter={KERNEL}"


@pytest.fixture
def winner(monkeypatch):
    """`winner(*plans)` races only those candidates, each twice as fast as what came before."""

    def set_winner(*plans):
        checked = autotune._Race.checked
        winners = [None if x == "xla" else choices.from_text(x) for x in plans]
        monkeypatch.setattr(
            autotune._Race, "checked", lambda race, x: x in winners and checked(race, x)
        )
        monkeypatch.setattr(timing, "speedup", lambda *_: 2.0)

    return set_winner


def entries(tuning):
    return list(tuning._entries.values())


def chosen(tuning):
    return {entry["direction"]: entry["plan"] for entry in entries(tuning)}


def tuning_with(plan, case=CASE, **options):
    """A tuning that gives each pass of the case this plan, as if it had won."""

    def entry(lowered, arrays):
        device = lowered.device.device_kind
        return {"device": device, **lowered.signature(), "plan": plan, "speedup": 2}

    with mock.patch.object(autotune, "_tune", entry):
        return jd.autotune(jax.jit(both_passes(case, **options)), case.cotangent, *case.operands)


def calls_in(function, arguments=ARGUMENTS):
    return set(native_calls(function.lower(*arguments).as_text()))


@pytest.mark.matrix
@pytest.mark.parametrize("name", cases.OPS)
def test_every_candidate_gives_the_default_results(name, monkeypatch):
    """A candidate that did not would make the tuner warn, which fails the test."""
    raced = []
    monkeypatch.setattr(timing, "speedup", lambda run, *_: raced.append(run) or 1.0)
    case = cases.OPS[name]()
    tuning = jd.autotune(both_passes(case), case.cotangent, *case.operands)
    assert chosen(tuning) == {"forward": "", "backward": ""} and len(raced) >= 2


@pytest.mark.cpu
def test_a_label_map_is_tuned_too(winner):
    winner("xla")
    x, points = cases.sample().operands
    labels = np.int32(x * 2**24)
    read = jax.jit(functools.partial(jd.sample, method="nearest", fill_value=-1))
    expected = read(labels, points)
    with jd.autotune(read, labels, points):
        assert [plan.kernel for plan in jd.explain(read, labels, points)] == ["xla"]
        np.testing.assert_array_equal(read(labels, points), expected)
    assert not timing.agree([expected + 1], [np.asarray(expected)], labels.dtype)


def test_a_winning_choice_is_followed_only_inside_the_context(winner):
    winner(CHOICE)
    function = jax.jit(both_passes(CASE))
    default = jd.explain(function, *ARGUMENTS)
    with jd.autotune(function, *ARGUMENTS) as tuning:
        assert chosen(tuning) == {"forward": "", "backward": CHOICE} and CHOICE in str(tuning)
        assert KERNEL in jd.explain(function, *ARGUMENTS)[1].kernel
        assert f'hint = "{CHOICE}"' in function.lower(*ARGUMENTS).as_text()
        assert_matches_oracle(CASE, *function(*ARGUMENTS))
    assert jd.explain(function, *ARGUMENTS) == default and KERNEL not in default[1].kernel
    assert "hint" not in function.lower(*ARGUMENTS).as_text()


def test_a_choice_that_another_brings_with_it_is_tuned_too(winner):
    both = f"{CHOICE} {SECOND_CHOICE}"
    winner(CHOICE, both)
    tuning = jd.autotune(both_passes(CASE), *ARGUMENTS)
    assert chosen(tuning)["backward"] == both and max(x["speedup"] for x in entries(tuning)) == 4


def test_fixed_choices_are_not_tuned_and_rule_out_the_xla_form(winner):
    both = f"{CHOICE} {SECOND_CHOICE}"
    winner(f"scatter={OTHER_SCATTER}", both, "xla")
    with harness.use_plan(CHOICE):
        tuning = jd.autotune(both_passes(CASE), *ARGUMENTS)
    assert chosen(tuning) == {"forward": "xla", "backward": both}


def test_use_plan_outranks_a_tuning_choice_by_choice():
    def backward():
        return jd.explain(both_passes(CASE), *ARGUMENTS)[1].settings

    tuned = choices.from_text(f"{CHOICE} {SECOND_CHOICE}")
    (second,) = choices.from_text(SECOND_CHOICE)
    tuning = jd.Tuning(
        x for x in entries(tuning_with(choices.to_text(tuned))) if x["direction"] == "backward"
    )
    with tuning, jd.use_plan(**{second: 3}):
        assert backward().items() >= (tuned | {second: 3}).items()
    with jd.use_plan(scatter=OTHER_SCATTER), tuning:
        assert backward()["scatter"] == OTHER_SCATTER
    with tuning_with("xla"), harness.use_plan(CHOICE):
        assert calls_in(jax.jit(both_passes(CASE))) == {"deform_attention_backward"}


@pytest.mark.parametrize("tuned", [CHOICE, "xla"])
def test_a_fixed_choice_that_is_refused_leaves_the_tuned_one(tuned):
    tuning = jd.Tuning(x for x in entries(tuning_with(tuned)) if x["direction"] == "backward")
    with tuning, jd.use_plan(scatter="owned" if harness.backend().is_gpu else "atomic"):
        plan = jd.explain(both_passes(CASE), *ARGUMENTS)[1]
    assert plan.kernel == ("xla" if tuned == "xla" else f"{KERNEL}_scatter")
    assert "since this is a" in plan.note


def test_no_candidate_displaces_a_fixed_choice(monkeypatch):
    """On a GPU another scatter would rule the points out, and on a CPU a wider vector the parts."""
    monkeypatch.setattr(timing, "speedup", lambda *_: 1.2)
    fixed, shape = ("points=1", (8, 8, 3)) if harness.backend().is_gpu else (CHOICE, (16, 16, 24))
    with harness.use_plan(fixed):
        gradient = jax.grad(lambda x: jd.sample(x, np.ones((10, 2), np.float32)).sum())
        tuning = jd.autotune(jax.jit(gradient), np.ones(shape, np.float32))
    assert fixed in chosen(tuning)["backward"]


def test_unmapped_vectors_count_with_the_whole_batch_as_in_saved_tunings(monkeypatch):
    monkeypatch.setattr(autotune, "_tune", lambda lowered, _: lowered.signature())
    monkeypatch.setattr(autotune, "Tuning", list)
    splat = jax.vmap(lambda *x: jd.splat(*x, (3, 4)), (None, 0))
    (signature,) = jd.autotune(splat, np.ones((5, 8), np.float32), np.ones((2, 5, 2), np.float32))
    assert signature["operands"]["vectors"] == "float32[2, 5, 8]"


def test_the_xla_form_can_win(winner):
    winner("xla")
    function = jax.jit(both_passes(CASE))
    with jd.autotune(function, *ARGUMENTS):
        assert not calls_in(function)
        assert [plan.kernel for plan in jd.explain(function, *ARGUMENTS)] == ["xla", "xla"]
        assert_matches_oracle(CASE, *function(*ARGUMENTS))


@pytest.mark.parametrize("options", [{"implementation": "native"}, {"deterministic_grad": True}])
def test_the_common_keywords_rule_out_the_xla_form(options, winner):
    function = jax.jit(both_passes(CASE, **options))
    with tuning_with("xla"):  # It is for other keywords.
        assert len(calls_in(function)) == 2
    with tuning_with("xla", **options), pytest.warns(RuntimeWarning, match="rules it out"):
        assert len(calls_in(function)) == 2
    winner("xla")
    assert set(chosen(jd.autotune(function, *ARGUMENTS)).values()) == {""}


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_a_candidate_with_other_results_is_refused(factor, winner, monkeypatch):
    run = lowering.Lowering.run

    def planted(self, choice, *arrays, **options):
        return [x * factor if choice else x for x in run(self, choice, *arrays, **options)]

    monkeypatch.setattr(lowering.Lowering, "run", planted)
    winner(CHOICE)
    with pytest.warns(RuntimeWarning, match="changes the results of deform_attention's backward"):
        assert chosen(jd.autotune(both_passes(CASE), *ARGUMENTS))["backward"] == ""


def test_the_function_runs_once_and_its_real_operands_are_raced(monkeypatch):
    raced, runs = [], []
    monkeypatch.setattr(autotune, "_tune", lambda _, arrays: raced.append(arrays) or {})
    monkeypatch.setattr(autotune, "Tuning", list)
    x = np.arange(24, dtype=np.float32).reshape(2, 12)

    @jax.jit
    def step(x):
        return jax.lax.scan(lambda x, _: (jd.prelu(x, 0.5) + 1, None), 2 * x, length=3)[0]

    step(x)  # Being in jit's cache must not hide the passes.
    jd.autotune(lambda x, times: runs.append(step(times * x)), x, times=3)
    assert len(runs) == len(raced) == 1
    np.testing.assert_array_equal(raced[0][0], 6 * x)
    assert "callback" not in step.lower(x).as_text()


@pytest.mark.slow
def test_large_operands_are_recorded_on_a_pool_of_one_thread():
    """A callback that waited for its arguments would wait for the thread that it occupies."""
    code = """
import faulthandler, jax, numpy as np, jaxdeform as jd
from jaxdeform._plans import autotune
faulthandler.dump_traceback_later(60, exit=True)
x, raced = np.arange(-2**20, 0, dtype=np.float32), []
autotune._tune, autotune.Tuning = lambda _, arrays: raced.append(arrays), list
jd.autotune(jax.jit(lambda x: jax.lax.fori_loop(0, 9, lambda _, x: jd.prelu(x, 0.5), 2 * x)), x)
np.testing.assert_array_equal(raced.pop()[0], 2 * x)  # Although XLA has reused that buffer.
rng = np.random.default_rng(0)
image, points = rng.random((300, 300, 3), np.float32), 300 * rng.random((1 << 17, 2), np.float32)
jd.autotune(jax.value_and_grad(lambda x: jd.sample(x, points).sum()), image)
assert [np.array_equal(arrays[1], points) for arrays in raced] == [True, True]
"""
    processes.output(processes.python("-c", code, PJRT_NPROC="1", JAX_PLATFORMS="cpu"))


@pytest.mark.parametrize(
    "other",
    [
        lambda: cases.attention((3,), queries=300),
        lambda: cases.attention(queries=300, shapes=((7, 5), (3, 2))),
        lambda: cases.attention(queries=300, rule="discrete"),
        lambda: CASE.astype(np.float16),
    ],
    ids=["shape", "levels", "method", "dtype"],
)
def test_a_plan_is_for_its_pass_alone(other):
    case = other()
    with tuning_with("xla"):
        assert len(calls_in(jax.jit(both_passes(case)), (case.cotangent, *case.operands))) == 2
        assert calls_in(jax.jit(both_passes(CASE, wanted=(0,)))) == {"deform_attention_backward"}


def test_joining_and_nesting(tmp_path):
    prelu, function = cases.prelu(), jax.jit(both_passes(CASE))
    xla, default, other = tuning_with("xla"), tuning_with(""), tuning_with("xla", prelu)
    assert (xla | default) == default != xla == (default | xla) and len(xla | other) == 4
    with xla, other:
        assert not calls_in(function)
        with default, xla, default:
            assert calls_in(function)
        elsewhere = []
        thread = threading.Thread(target=lambda: elsewhere.extend(calls_in(function)))
        thread.start()
        thread.join()
        assert elsewhere and not calls_in(function)
    for tuning in xla | other, jd.Tuning():
        tuning.save(tmp_path / "plans.json")
        assert entries(jd.Tuning.load(tmp_path / "plans.json")) == entries(tuning)
    with pytest.raises(TypeError):
        xla | {}


def test_equal_tunings_share_jits_cache():
    traces = []
    function = jax.jit(lambda x: traces.append(x))
    for tuning in tuning_with("xla"), tuning_with("xla"), tuning_with(""):
        with tuning:
            function(0)
    assert len(traces) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"plan": "scatter=telepathic"}, "'scatter=telepathic' is unknown"),
        ({"plan": "warp_speed"}, "'warp_speed' is unknown"),
        ({"device": "Abacus"}, "it is for Abacus"),
        ({"op": "deform_everything"}, "2 of the plans"),
        ({"plan": 7}, "2 of the plans"),
        ({"new_field": 1}, "2 of the plans"),
        ({"format": 2}, "of format 2"),
    ],
)
def test_unknown_and_unfit_plans_are_skipped_with_a_warning(change, message, tmp_path):
    stored = {"format": 1, "plans": [entry | change for entry in entries(tuning_with("xla"))]}
    (tmp_path / "plans.json").write_text(json.dumps(stored | change))
    with pytest.warns(RuntimeWarning, match=message), jd.Tuning.load(tmp_path / "plans.json"):
        text = jax.jit(both_passes(CASE)).lower(*ARGUMENTS).as_text()
    assert len(native_calls(text)) == 2 and "hint" not in text


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1}'])
def test_another_kind_of_file_is_refused(text, tmp_path):
    (tmp_path / "other").write_text(text)
    with pytest.raises(ValueError, match=r"Tuning\.load: path must be a file that"):
        jd.Tuning.load(tmp_path / "other")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-le"])
def test_a_file_under_home_loads_in_any_encoding_of_json(encoding, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    tuning, path = tuning_with("xla"), tmp_path / "plans.json"
    tuning.save("~/plans.json")
    path.write_text(path.read_text(), encoding)
    assert jd.Tuning.load("~/plans.json") == tuning


def test_bad_arguments():
    with pytest.raises(TypeError, match="autotune: function must be callable"):
        jd.autotune(None)
    with pytest.raises(TypeError, match="autotune: each argument must hold real values"):
        jd.autotune(jd.prelu, jax.ShapeDtypeStruct((3,), np.float32), 0.5)
    with pytest.raises(TypeError, match=r"call Tuning\.load\('plans.json'\)"):
        jd.Tuning("plans.json")
    with pytest.warns(RuntimeWarning, match="ran no native pass"):
        assert not jd.autotune(jd.prelu, np.ones(3, np.float32), 0.5, implementation="xla")


def test_without_jit_and_in_float64_that_the_function_itself_enables(winner):
    winner("xla")

    def function():
        with jax.enable_x64(True):
            return jd.prelu(np.linspace(-1, 1, 9), 0.5)

    with jax.disable_jit():
        (entry,) = entries(jd.autotune(function))
    assert entry["plan"] == "xla" and entry["operands"]["x"] == "float64[9]"


@pytest.mark.matrix
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("spec", [P("x"), P(None, "y")], ids=["batch", "queries"])
def test_sharded_passes(kind, spec, winner):
    winner("xla")
    mesh = jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType[kind],) * 2)
    arguments = place(CASE, mesh, [spec, P(spec[0]), spec, spec])
    function = jax.jit(both_passes(CASE))
    with jax.set_mesh(mesh), jd.autotune(function, *arguments):
        assert not calls_in(function, arguments)
        assert_matches_oracle(CASE, *function(*arguments))
        assert spec[0] is None or not harness.collectives(
            function.lower(*arguments).compile().as_text()
        )
