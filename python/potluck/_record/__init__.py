"""Records of what a job received, for `record=` and `replay=`."""
