"""What is measured: a head, or a traced network, behind one interface."""
