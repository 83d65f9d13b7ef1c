"""Linear read-outs of what a simulator knows, from hidden states."""
