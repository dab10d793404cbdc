"""The methods of the control socket. They check parameters and call the packages below."""
