from fl_lightning.cli.main import main

main()
