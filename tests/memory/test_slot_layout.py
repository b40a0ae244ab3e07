"""Slots of several sizes keep to their memory, in the model's proportions, and can run every layer."""

from hypothesis import given
from hypothesis import strategies as st

from tightfit.memory.slot_layout import SizeClass, SlotLayout

LAYOUTS = st.lists(st.builds(SizeClass, st.integers(1, 9), st.integers(1, 30)), min_size=1).map(SlotLayout.of)


@given(LAYOUTS, st.integers(0, 1000), st.integers(1, 8))
def test_a_scaled_layout_is_the_largest_that_fits(whole, max_bytes, min_largest):
    part = whole.scaled_to_fit(max_bytes, min_largest=min_largest, overhead_per_slot=1)
    assert part.bytes + part.count <= max_bytes and part.count <= whole.count
    assert part.sizes().count(whole.largest_bytes) >= min(part.count, min_largest)
    if part.count < whole.count:
        larger = whole.scaled(part.count + 1, min_largest=min_largest)
        assert larger.count == part.count + 1 and larger.bytes + larger.count > max_bytes


@given(LAYOUTS, st.floats(0, 1))
def test_each_size_gets_its_share_of_the_slots(whole, share):
    part = whole.scaled(round(share * whole.count), min_largest=1)
    for slot_bytes, slots in whole.classes:
        assert abs(part.sizes().count(slot_bytes) - slots * part.count / whole.count) < 1
        assert part.first_fitting(slot_bytes) == sum(size < slot_bytes for size in part.sizes())
    assert whole.scaled(whole.count, min_largest=1) == whole
