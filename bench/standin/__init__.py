"""The parts of make_standin.py. They need only numpy."""
