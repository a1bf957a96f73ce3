import matplotlib
import matplotlib.pyplot as plt

plt.plot([1, 2])
plt.show()
plt.savefig("after-show.png")
for layout in ("constrained", "tight"):
    figure, axes = plt.subplots(2, layout=layout)
    axes[0].set_title("A title")
    figure.colorbar(axes[1].imshow([[1, 2], [3, 4]]))
    plt.show()
    figure.savefig(f"{layout}.png")
print(matplotlib.get_backend(), plt.get_fignums())
