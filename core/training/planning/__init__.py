"""Works out a run's rows, steps, memory and problems before any weights are loaded."""
