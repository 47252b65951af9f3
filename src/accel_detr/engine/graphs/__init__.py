"""Records calls as graphs and replays them. A backend only does the recording."""
