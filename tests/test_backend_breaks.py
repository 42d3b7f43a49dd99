"""What the backend knows on the far side of a graph break."""

import pytest
import torch
from torch import nn

import fxlint
from tests.compiling import compiled, counts, hazards, line_of, rules, slots

pytestmark = pytest.mark.usefixtures("backend")


def test_a_count_made_before_a_break_is_the_cause_after_it():
    def mean(total, slot):
        hits = counts(slot)
        print("counted")
        return total / hits

    (warning,) = hazards(compiled(mean), torch.ones(4), slots())
    assert line_of(warning) == "return total / hits"
    assert "scatter_add" in str(warning.message)
    assert "torch_dynamo_resume" not in str(warning.message)


def test_a_clamp_before_a_break_clears_it():
    def mean(total, slot):
        hits = counts(slot).clamp(min=1)
        print("counted")
        return total / hits

    assert not hazards(compiled(mean, options={"strict": True}), torch.ones(4), slots())


def test_a_mask_made_before_a_break_still_guards():
    def mean(total, slot):
        hits = counts(slot)
        seen = hits > 0
        print("counted")
        return total[seen] / hits[seen]

    assert not hazards(compiled(mean), torch.ones(4), slots())


def test_an_inf_that_a_later_graph_drops_is_no_finding():
    def inverse(slot):
        weight = counts(slot).pow(-0.5)
        print("inverted")
        return weight.masked_fill(weight.isinf(), 0)

    assert not hazards(compiled(inverse), slots())


def test_the_gradient_flows_back_through_a_break():
    def hidden(x):
        root = x.sqrt()
        print("rooted")
        return torch.where(x > 0, root, 0)

    assert rules(compiled(hidden), torch.randn(4, requires_grad=True)) == ["masked-nan-gradient"]


def test_a_write_between_graphs_counts():
    @torch.compiler.disable
    def floor_at_one(hits):
        hits.clamp_(min=1)

    def mean(total, slot):
        hits = counts(slot)
        floor_at_one(hits)
        return total / hits

    assert not hazards(compiled(mean), torch.ones(4), slots())


def test_a_frame_that_dynamo_gives_up_on_is_checked_all_the_same():
    def stepwise(total, slot):
        for _ in range(2):
            print("step")
            total = total / counts(slot)
        return total

    (warning,) = hazards(compiled(stepwise), torch.ones(4), slots())
    assert line_of(warning) == "total = total / counts(slot)"


def test_assume_outside_any_graph_counts():
    @torch.compiler.disable
    def declared(hits):
        return fxlint.assume(hits, min=1)

    assert not hazards(compiled(lambda total, slot: total / declared(counts(slot))), torch.ones(4), slots())


def test_a_tensor_from_numpy_is_no_evidence(caplog):
    @torch.compiler.disable
    def through_numpy(x):
        return torch.from_numpy(x.numpy() * 0)

    assert not hazards(compiled(lambda x: x / through_numpy(x + 1)), torch.ones(4))
    assert not hazards(compiled(lambda x, i: x / through_numpy(i + 1)), torch.ones(8), slots())
    assert "made from Python data outside any graph" in caplog.text


def guarded_by_if(x, mask):
    n = mask.sum()
    if n > 0:
        return x / n
    return x * 0


def guarded_by_truth(x, mask):
    n = mask.sum()
    if n:
        return x / n
    return x * 0


def guarded_by_item(x, mask):
    n = mask.sum()
    if n.item() > 0:
        return x / n
    return x * 0


def guarded_by_size(x, mask):
    chosen = x[mask]
    if chosen.numel() == 0:
        return x.sum() * 0
    return chosen.mean()


def guarded_by_assert(x, mask):
    n = mask.sum()
    assert n > 0
    return x / n


@pytest.mark.parametrize("function", [guarded_by_if, guarded_by_truth, guarded_by_item, guarded_by_size])
@pytest.mark.parametrize("first", [True, False])
def test_a_test_in_python_guards_the_side_that_it_leads_to(function, first):
    function = compiled(function)
    for selected in (first, not first, not first):
        assert not hazards(function, torch.ones(3), torch.full((3,), selected))


def test_an_assertion_guards_what_follows():
    assert not hazards(compiled(guarded_by_assert), torch.ones(3), torch.ones(3, dtype=torch.bool))


def test_a_side_first_taken_in_a_warm_run_knows_what_came_before():
    def mean(total, slot, wanted):
        hits = counts(slot)
        if wanted.any():
            return total / hits
        return total + hits

    function = compiled(mean)
    for _ in range(2):
        assert not hazards(function, torch.ones(4), slots(), torch.tensor([False]))
    (warning,) = hazards(function, torch.ones(4), slots(), torch.tensor([True]))
    assert "scatter_add" in str(warning.message)


def test_a_write_unseen_in_a_warm_run_leaves_no_stale_fact():
    def mean(total, slot, wanted):
        hits = counts(slot)
        torch.compiler.disable(lambda: hits.clamp_(min=1))()
        if wanted.any():
            return total / hits
        return total + hits

    function = compiled(mean)
    for wanted in (False, True, True):
        assert not hazards(function, torch.ones(4), slots(), torch.tensor([wanted]))


def test_a_number_read_before_a_break_is_followed_through_python_arithmetic():
    def mean(x, mask):
        n = mask.sum().item()
        return x / n

    def guarded_mean(x, mask):
        n = max(mask.sum().item(), 1)
        return x / n

    def mean_of_chosen(x, mask):
        chosen = x[mask]
        return chosen.sum() / len(chosen)

    example = torch.ones(3), torch.tensor([True, True, False])
    assert rules(compiled(mean), *example) == ["div-by-zero"]
    assert rules(compiled(mean_of_chosen), *example) == ["div-by-zero"]
    assert not hazards(compiled(guarded_mean, options={"strict": True}), *example)


def test_a_number_whose_way_is_lost_is_not_a_constant_after_the_break(caplog):
    def scaled(x):
        tops = [x.max().item()]
        return x / tops[0]

    (note,) = hazards(compiled(scaled, options={"strict": True}), torch.tensor([1.0, 7.0]))
    assert str(note.message).startswith("note[div-by-zero]")
    assert "the number read from this tensor is fixed" in caplog.text


def test_nonzero_is_seen_even_before_the_first_graph():
    def picked(x):
        return x[x.nonzero()].mean()

    found = rules(compiled(picked), torch.tensor([1.0, 0, 2], requires_grad=True))
    assert sorted(found) == ["empty-reduction", "nonzero-in-grad-path"]


def test_the_graphs_are_those_that_any_backend_gets(backend, monkeypatch):
    def picked(x):
        return (x + 1)[x.nonzero()] * x.unique().sum()

    def collecting(codes):
        return lambda module, _: codes.append(module.code) or module.forward

    ours, theirs = [], []
    monkeypatch.setattr(backend.dynamo, "inductor", lambda *_: collecting(ours))
    function, settings = compiled(picked), torch._dynamo.config.get_config_copy()
    for _ in range(2):
        function(torch.tensor([1.0, 0, 2]))
    assert torch._dynamo.config.get_config_copy() == settings
    torch.compiler.reset()
    torch.compile(picked, backend=collecting(theirs))(torch.tensor([1.0, 0, 2]))
    assert len(ours) > 1
    assert ours == theirs


def test_a_whole_training_step_is_judged_by_its_loss():
    model = nn.Linear(3, 3)
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        (model(x) * x).square().sum().sqrt().backward()
        optimizer.step()
        optimizer.zero_grad()

    assert rules(compiled(step), torch.randn(2, 3)) == ["singular-gradient"]


def test_a_compiled_function_inside_another_is_part_of_its_run():
    @compiled
    def divided(total, hits):
        print("dividing")
        return total / hits

    def mean(total, slot):
        return divided(total, counts(slot).clamp(min=1))

    assert not hazards(compiled(mean), torch.ones(4), slots())
