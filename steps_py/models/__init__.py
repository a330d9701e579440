"""Networks, their inputs and scores, and the model directory."""
