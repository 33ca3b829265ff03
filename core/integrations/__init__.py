"""Outside systems that take over one part of training. `app.py` registers each."""
