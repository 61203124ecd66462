"""Every public function beside its peers, on kinds of input that nothing was tuned on."""
