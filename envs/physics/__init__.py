"""Physics engines that step a batch of one scene."""
