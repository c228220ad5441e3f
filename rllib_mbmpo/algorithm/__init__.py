"""The policy and the critic, the inner and the outer step, exploration and planning."""
