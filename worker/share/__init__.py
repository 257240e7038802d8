"""`share`: a job's workers divide each epoch's batches among themselves.

`loop` is one loop of the script, and `held` is what it holds of the job's batches. `feed` ties those to the steps.
`framework_epoch` takes the place of `loop` where a framework's trainer makes the steps.
"""
