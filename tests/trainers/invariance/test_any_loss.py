"""Any loss, unchanged and without a warning, trains what a plain PyTorch loop on whole batches does."""

import coupled_losses as cases
import pytest
from jobs import largest_gap, spawn, summary, weights
from plain_loop import assert_equals_plain_loop, assert_is_split, train_each

EXACT = [*cases.PLAIN, *cases.GLOBAL, *cases.LATE]
# The numbers of processes and of accumulation steps. With 3 and 2, each rank has pieces of two samples.
CUTS = [(2, 1), *(pytest.param(cut, marks=pytest.mark.slow) for cut in [(1, 1), (3, 1), (1, 2), (3, 2)])]


@pytest.fixture(scope="module", params=CUTS, ids=str)
def runs(request, tmp_path_factory):
    processes, accumulate = request.param
    root = tmp_path_factory.mktemp("coupled")
    spawn(train_each, root, [*EXACT, *cases.NOISY], {"accumulate": accumulate}, processes=processes).wait()
    return root, processes, accumulate


@pytest.fixture(scope="module")
def on_one_process(tmp_path_factory):
    root = tmp_path_factory.mktemp("alone")
    spawn(train_each, root / "1", cases.NOISY).wait()
    spawn(train_each, root / "2", [cases.batch_norm], {"accumulate": 2}).wait()
    return root


@pytest.mark.parametrize("case", EXACT)
def test_equals_a_plain_loop_and_the_encoder_sees_only_its_share(case, runs, on_one_process):
    root, processes, accumulate = runs
    if case is cases.batch_norm and accumulate > 1:  # Its statistics are those of each accumulation step.
        assert largest_gap(weights(root / case.__name__), weights(on_one_process / "2" / case.__name__)) < 1e-9
    else:
        assert_equals_plain_loop(case, root, processes, accumulate)


@pytest.mark.parametrize("case", cases.NOISY)
def test_dropout_in_a_split_call_draws_the_masks_of_one_process(case, runs, on_one_process):
    root, processes, accumulate = runs
    assert largest_gap(weights(root / case.__name__), weights(on_one_process / "1" / case.__name__)) < 1e-9
    assert summary(root / case.__name__)["warnings"] == []
    assert_is_split(case, root / case.__name__, processes * accumulate)


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "accumulate"), [(2, 1), (3, 2)])
def test_a_language_models_own_loss_keeps_the_plain_step(processes, accumulate, tmp_path):
    pytest.importorskip("transformers")
    spawn(train_each, tmp_path, [cases.language_model], {"accumulate": accumulate}, processes=processes).wait()
    assert_equals_plain_loop(cases.language_model, tmp_path, processes, accumulate)


def test_a_run_resumes_on_another_number_of_processes(tmp_path):
    chosen = [cases.info_nce, cases.late_codebook, cases.queue, cases.own_generator, cases.late_term]
    spawn(train_each, tmp_path, chosen, {"max_steps": 3}, processes=2).wait()
    spawn(train_each, tmp_path, chosen, {"resume": True}, processes=3).wait()
    for case in chosen:
        assert_equals_plain_loop(case, tmp_path, processes=3)
