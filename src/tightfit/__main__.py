from tightfit.cli.main import main

main()
