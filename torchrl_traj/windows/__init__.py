"""History windows, future windows and n-step transitions."""
