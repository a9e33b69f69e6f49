"""Each implementation against the plain-Python model, on a table small enough to overflow."""

import pytest

from support.tables import IMPLEMENTATIONS, POLICIES, Harness

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_random_walk(implementation, policy):
    Harness(POLICIES[policy], implementation=implementation).run(seed=0, steps=60)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_state_machine(implementation, policy):
    hypothesis = pytest.importorskip("hypothesis")
    from hypothesis import stateful
    from hypothesis import strategies as st

    batches = st.lists(
        st.sampled_from(Harness.POOL.tolist()), min_size=Harness.BATCH, max_size=Harness.BATCH
    )

    class Machine(stateful.RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.harness = Harness(POLICIES[policy], implementation=implementation)

        @stateful.rule(
            keys=batches,
            seed=st.integers(0, 2**16),
            now=st.none() | st.integers(0, 30),
            long_lived=st.booleans(),
        )
        def write(self, keys, seed, now, long_lived):
            self.harness.write(keys, seed, now, long_lived)

        @stateful.rule(first=st.integers(0, len(Harness.POOL) - Harness.BATCH))
        def write_distinct(self, first):
            self.harness.write(Harness.POOL[first : first + Harness.BATCH].tolist(), first)

        @stateful.rule(keys=batches)
        def delete(self, keys):
            self.harness.delete(keys)

        @stateful.invariant()
        def agrees(self):
            self.harness.check()

    settings = hypothesis.settings(
        max_examples=15,
        stateful_step_count=25,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    stateful.run_state_machine_as_test(Machine, settings=settings)
