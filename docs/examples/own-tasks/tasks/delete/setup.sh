echo stopped > old.log
echo started > new.log
