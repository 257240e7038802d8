"""The equations of the update rules. A rule's record in `protocol.rules` names its module here, which has:

    coefficients(options, rate, t, bound)   the scalars for a tensor's t-th step
    move(g, where, step)                    updates a cache line of state, and returns `moves`, from `common`
    PACED_BY_ROOT                           whether pacing multiplies its rate by the square root of the usual factor
    NORMALIZED                              optional: its steps keep their size, so pacing warms up and limits its rate
    next_bound(bound, options)              optional: advances `bound`, a number that the arena keeps for each tensor

A racing write may be lost, but must never make a step huge. So `move` reads each element once, computes from
those values, and never reads back what it has stored.
"""
