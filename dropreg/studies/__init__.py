"""From a data set to an answer: what the commands train, compare, predict and gap do."""
