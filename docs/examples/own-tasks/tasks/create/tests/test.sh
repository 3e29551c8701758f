if [[ -f todo.md && ! -s todo.md ]]; then
  reward=1
else
  reward=0
fi
echo $reward > "$SANDLOOP_VERIFIER/reward.txt"
