"""How the processes of one server start and talk to each other."""
