"""The rules for going on from a checkpoint: what a start may change, and what it is refused.

A *resume* goes on from the run's own checkpoint. A *branch* begins a new run from another run's,
named in checkpoint.initial_load_path. `checkpoint/start.py` has chosen the checkpoint, and
`engine/plan.py` has made the `RunPlan`, by the time that these rules run. A rule is a function
that raises a `UserError` with the cause and the cure. Nothing in the run folder is replaced until
all have passed.

`before_launch.py` has the rules that need only the recipe and the checkpoint's state.json. They
import no torch, and run in dry runs, before the ranks are launched, and again on rank 0:

1. The base model and the starting checkpoint are those that the run began with. So are [init] and
   [scaling] (`first_weights.py`). A stage that has begun keeps its teacher (`teacher.py`).
2. The stages that have begun keep their names and their order, and finished ones their settings.
3. The seed is the one that has ordered the data so far, and no trained batch is to be skipped.
4. A new stage does not stretch an earlier stage's decay by accident.

`before_loading.py` has those that need the model or the data, or that apply only if there are steps
left to train. They run on every rank, once the task is built and before any weight is loaded:

5. The model has the checkpoint's shape and added tokens. It may add more tokens, and only a branch
   may change mtp.layers.
6. A trained stage's files may have moved, but have the same content.
7. A seed checkpoint is not written over an existing one.
8. If no step is left, the checkpoint is the run's own, and a finished run's model is unchanged.
9. The checkpoint has optimizer state, and that is of the recipe's optimizer.
10. Only a branch may count its steps from 0 again.
11. A branch's model computes what its parent's did (`branching.py`).

To add a rule, write it in the first of the two files that has what it needs, and call it from the
`check_...` function at the top. A new config key needs no rule: a finished stage refuses a change
to it, unless `checkpoint/history.py` lists it among the keys that do not affect what is learned.

Two refusals come earlier, since the steps cannot be planned without them: `plan_stages` holds
trained steps to their stages, and an epoch that is under way to its size. A change that is allowed
is logged by `changes.py`.
"""
