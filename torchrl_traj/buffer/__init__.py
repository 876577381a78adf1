"""``TrajectoryBuffer``, and the parts to which its methods hand their work."""
