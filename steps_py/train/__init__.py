"""The training loop, batches, augmentation, optimisers, schedules and distribution."""
