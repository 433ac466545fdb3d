"""Ways round what one runtime refuses or miscomputes. Each target lists those it needs."""
