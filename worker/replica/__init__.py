"""A worker's copy of a shared model.

A push goes from `SharedOptimizer._take_step` through `Replica.push`, `ModelClient.transfer` and `ShardClient.transfer`
to a transport. To follow it, read:

1. the table at the top of `policy`;
2. `tensor`, `base_copies`, `edits` and `loads`, for how an edit is found and sent;
3. `plan` and `replica`, for a push and a pull;
4. `members`, `structure` and the rest of `policy`, for joining, changes to the module, and leaving.

The other files can each be read alone.
"""
