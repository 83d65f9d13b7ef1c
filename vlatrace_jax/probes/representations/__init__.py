"""The paper's first stage: pooled states of checkpoints, compared by CKA."""
